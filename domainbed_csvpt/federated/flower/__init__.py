"""The federated steps as a Flower app. Only this package imports `flwr`."""
