"""Dataset readers, one file per benchmark. Each turns files on disk into tables and protocols."""
