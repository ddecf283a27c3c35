"""Pools of real memory under array libraries.

budget.ArrayPool      what is tried before a refusal, and how the program hears of it
numpy_pool.NumpyPool  on handler.py, NumPy's four callbacks, and pages.py
cupy_pool.CupyPool    on streams.py, which keeps CUDA streams apart
"""
