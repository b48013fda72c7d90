/* A process that never uses CUDA. */
int main(void) { return 0; }
