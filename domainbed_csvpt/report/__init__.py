"""Any DomainBed sweep folder -> tables, paired differences and figures."""
