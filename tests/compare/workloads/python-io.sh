python3 /suite/cpython.py 3 test_io test_fileio
