"""The backend for Megatron Core, and the libraries that build on it. Importing this imports none of them."""
