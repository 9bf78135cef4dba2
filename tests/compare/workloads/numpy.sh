OPENBLAS_NUM_THREADS=2 python3 /suite/with_numpy.py
