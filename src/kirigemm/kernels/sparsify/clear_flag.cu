// Goes ahead of a kernel whose threads can only raise the flag.

extern "C" __global__ void clear_flag(unsigned* flag) { *flag = 0; }
