"""Trinity-RFT runs every other file in this folder, so it holds only the plugin."""
