"""Makes tables, paired differences and figures from any DomainBed sweep folder."""
