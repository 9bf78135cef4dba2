POLARS_MAX_THREADS=2 OPENBLAS_NUM_THREADS=1 python3 /suite/with_polars.py
