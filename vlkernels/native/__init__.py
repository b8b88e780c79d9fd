"""The C libraries built from `csrc/`, where the install could build them."""
