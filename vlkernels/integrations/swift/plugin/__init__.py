"""ms-swift puts a plugin's folder first on `sys.path`, so this one holds nothing that could hide another module."""
