"""The hand-written part of the kernels. These files are read as text: a kernel's source gets the functions it calls."""
