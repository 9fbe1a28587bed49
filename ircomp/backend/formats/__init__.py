"""Object files and libraries, a file or a folder for each format."""
