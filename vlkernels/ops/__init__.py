"""The registered ops, and one file per attention back end."""
