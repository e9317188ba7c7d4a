// Prints, as JSON, where CuTe's traits put each lane's elements in `mma` and `ldmatrix`.

#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

using namespace cute;

const char* before = "{";

// A layout maps a lane and one of its values to a number.
template <typename Map>
void print_layout(const char* name, const char* operand, Map map) {
    std::printf("%s\"%s %s\": [", before, name, operand);
    before = ",\n";
    for (int lane = 0; lane < size<0>(map); ++lane) {
        for (int value = 0; value < size<1>(map); ++value) {
            std::printf("%s%d", lane + value ? "," : "", int(map(lane, value)));
        }
    }
    std::printf("]");
}

// The numbers count down the columns of A (m x k), B (n x k) and C (m x n).
template <typename Instruction, typename Traits = MMA_Traits<Instruction>>
void print_mma(const char* name) {
    print_layout(name, "a", typename Traits::ALayout{});
    print_layout(name, "b", typename Traits::BLayout{});
    print_layout(name, "c", typename Traits::CLayout{});
}

// The values and the numbers are bits.
template <typename Instruction, typename Traits = Copy_Traits<Instruction>>
void print_ldmatrix(const char* name) {
    print_layout(name, "source", typename Traits::SrcLayout{});
    print_layout(name, "target", typename Traits::DstLayout{});
}

int main() {
    print_mma<SM75_16x8x8_F32F16F16F32_TN>("m16n8k8_f16");
    print_mma<SM75_8x8x16_S32S8S8S32_TN>("m8n8k16_s8");
    print_mma<SM80_16x8x16_F32F16F16F32_TN>("m16n8k16_f16");
    print_mma<SM80_16x8x16_S32S8S8S32_TN>("m16n8k16_s8");
    print_mma<SM80_16x8x32_S32S8S8S32_TN>("m16n8k32_s8");
    print_ldmatrix<SM75_U32x4_LDSM_N>("ldmatrix<false>");
    print_ldmatrix<SM75_U16x8_LDSM_T>("ldmatrix<true>");
    std::puts("}");
}
