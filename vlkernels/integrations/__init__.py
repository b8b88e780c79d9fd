"""One adapter per host. No other package imports a host."""
