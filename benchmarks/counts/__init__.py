"""Work that is counted from masks and schedules."""
