"""The Spark adapter: the classic and Connect backends, Hadoop paths, readers and writers."""
