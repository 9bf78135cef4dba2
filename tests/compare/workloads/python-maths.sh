if [ "$SIZE" = short ]; then
    python3 /suite/cpython.py 1 test_cmath
else
    python3 /suite/cpython.py 1 test_math test_cmath test_float
fi
