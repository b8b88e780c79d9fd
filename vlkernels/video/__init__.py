"""Reading videos into evenly sampled uint8 frames."""
