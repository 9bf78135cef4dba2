python3 /suite/cpython.py 4 test_io test_fileio
