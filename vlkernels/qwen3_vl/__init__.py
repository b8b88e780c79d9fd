"""Only for unpickling: the first release had `Frames` here."""
