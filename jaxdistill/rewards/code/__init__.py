"""The built-in reward for code: 1 if the program in a response passes the row's tests."""
