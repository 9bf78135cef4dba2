/* Instructions that some versions of QEMU get wrong. `instructions NAME` runs one without asking
   whether the processor has it. */
#include <stdio.h>
#include <string.h>

#define GATHER(n)                                                                         \
    asm volatile("vmovdqu (%1),%%ymm" #n "; vpcmpeqd %%ymm1,%%ymm1,%%ymm1;"               \
                 "vpgatherqq %%ymm1,(%0,%%ymm" #n ",8),%%ymm0; vmovdqu %%ymm0,(%2)"       \
                 :: "r"(table), "r"(index), "r"(out) : "memory", "xmm0", "xmm1", "xmm" #n); \
    printf("%ld %ld %ld %ld\n", out[0], out[1], out[2], out[3]);

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    if (strcmp(argv[1], "avx2") == 0) {
        long table[] = {10, 11, 12, 13}, index[] = {3, 2, 1, 0}, out[4];
        GATHER(3)
        GATHER(4)
    } else {
        for (long source = 0; source <= 12; source += 12) {
            long lowest;
            char carry;
            asm volatile("blsi %2,%0; setc %1" : "=r"(lowest), "=q"(carry) : "r"(source) : "cc");
            printf("%ld %d\n", lowest, carry);
        }
    }
}
