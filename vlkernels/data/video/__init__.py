"""Reading videos into evenly sampled uint8 frames. torch is imported only where frames are made."""
