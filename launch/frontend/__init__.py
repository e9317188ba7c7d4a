"""The front end is what the command line, the server and the Python API share."""
