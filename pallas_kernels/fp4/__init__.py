"""The FP4 format of key: how it is read (`format`) and written (`quantiser`), and its public functions."""
