"""Each API's requests are validated here and become one kind of request, and its replies are written."""
