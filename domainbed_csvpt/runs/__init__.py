"""What a run stores: its folder and records, and its model, loaded or exported."""
