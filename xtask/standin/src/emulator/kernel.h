// Takes the place of the CUDA toolkit's headers, as far as CubeCL's kernels use them. It includes no
// other header, since every kernel is compiled with it. A `line` is one of the kernel's CUDA source.

using size_t = unsigned long;
struct uint3 { unsigned x, y, z; };

// What a kernel and the emulator know of each other. The Rust types of the same names explain them.

namespace emu {
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Type { F32, TF32, F16, BF16 };
enum class Shuffle { Index, Xor, Up, Down };
constexpr size_t UNKNOWN = ~0ul;

struct Array {
    const char *name;
    size_t scalar_bytes;
    bool is_float, is_writable, is_on_host, can_race;
    size_t start, bytes;
};

struct Kernel {
    const char *name, *file;
    size_t launch_bound;
    bool cooperates;
    Array *arrays;
    size_t array_count;
    void (*bind)(void **arguments);
    void (*run)(void **arguments, const uint3 *place);
};

struct Fragment { void *values; Type kind; size_t rows, columns; };
}  // namespace emu

extern "C" {
unsigned char *emu_shared();
const void *emu_read(const emu::Array &, const void *at, size_t bytes, int line);
void emu_write(const emu::Array &, void *at, const void *from, size_t bytes, int line);
size_t emu_bad_local_index(int line);

void emu_sync_block(int line);
void emu_sync_warp(int line);
emu::u64 emu_shuffle(emu::Shuffle, unsigned mask, emu::u64 value, unsigned operand, int line);
unsigned emu_ballot(unsigned mask, bool value, int line);
unsigned emu_active_lanes(int line);
bool emu_elect(int line);

void emu_barrier_init(void *barrier, unsigned count);
bool emu_barrier_arrive(void *barrier, unsigned count, emu::i64 bytes, int line);
void emu_barrier_wait(void *barrier, bool parity, int line);
void emu_bulk_load(void *to, const void *map, const int *corner, size_t rank, void *barrier, int line);

float emu_round_to_tf32(float);
void emu_wmma_move(emu::Fragment, void *memory, size_t stride, bool by_column, bool stores, int line);
void emu_wmma_multiply(emu::Fragment d, emu::Fragment a, emu::Fragment b, emu::Fragment c, int line);
void emu_mma(emu::Type, size_t k, void *const *registers, int line);
void emu_move_matrices(bool stores, size_t count, bool transposes, unsigned offset, void *const *registers, int line);
}

#define __global__
#define __device__
#define __align__(bytes) alignas(bytes)
#define EMU_LINE int line = __builtin_LINE()
#define EMU_PLACE const uint3 &threadIdx, const uint3 &blockIdx, const uint3 &blockDim, const uint3 &gridDim

constexpr int warpSize = 32;
constexpr double inf = __builtin_inf(), NaN = __builtin_nan("");
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
extern "C" int printf(const char *, ...);
namespace std { template <class T> T &&move(T &value) { return static_cast<T &&>(value); } }

// What the translation makes of subscripts.
#define EMU_READ(array, pointer, index) (*(decltype(+pointer))emu_read(emu_arrays[array], pointer + (index), sizeof *pointer, __LINE__))
#define EMU_WRITE(array, pointer, index, ...) { __typeof__(*pointer) value_ = __VA_ARGS__; emu_write(emu_arrays[array], pointer + (index), &value_, sizeof value_, __LINE__); }
#define EMU_LOCAL(array, pointer, index) pointer[(size_t)(index) < sizeof array / sizeof *pointer ? (index) : emu_bad_local_index(__LINE__)]

// Arithmetic. The fast intrinsics are as exact as the host's library, which a card's are not.

#define EMU_UNARY(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
namespace emu::math {
EMU_UNARY(exp) EMU_UNARY(log) EMU_UNARY(log1p) EMU_UNARY(sqrt) EMU_UNARY(erf) EMU_UNARY(sin) EMU_UNARY(cos) EMU_UNARY(tan)
EMU_UNARY(tanh) EMU_UNARY(ceil) EMU_UNARY(floor) EMU_UNARY(trunc) EMU_UNARY(rint)
inline float rsqrt(float x) { return 1 / __builtin_sqrt(x); }
inline float powf(float x, float y) { return __builtin_powf(x, y); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline int abs(int x) { return x < 0 ? -x : x; }
inline i64 abs(i64 x) { return x < 0 ? -x : x; }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
inline float min(float a, float b) { return __builtin_fminf(a, b); }
#define EMU_ORDER(Result, A, B) \
    inline Result max(A a, B b) { return Result(a) > Result(b) ? a : b; } \
    inline Result min(A a, B b) { return Result(a) < Result(b) ? a : b; }
EMU_ORDER(int, int, int) EMU_ORDER(u32, u32, u32) EMU_ORDER(u32, int, u32) EMU_ORDER(u32, u32, int)
EMU_ORDER(i64, i64, i64) EMU_ORDER(u64, u64, u64)
}  // namespace emu::math
using namespace emu::math;
#define __expf exp
#define __logf log
#define __sinf sin
#define __cosf cos
#define __tanhf tanh
#define __powf powf
#define __fsqrt_rn sqrt
#define __frsqrt_rn rsqrt
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float x, float y) { return x / y; }
inline unsigned __umulhi(unsigned a, unsigned b) { return emu::u64(a) * b >> 32; }
inline emu::u64 __umul64hi(emu::u64 a, emu::u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

// The 16-bit floats. Every operation rounds its result.

namespace emu {
template <Type TYPE> struct Narrow {
    u16 bits;
    Narrow() = default;
    // To the nearest, and to the even one of two. Its NaN differs from that of unwritten memory.
    template <class T> [[gnu::always_inline]] Narrow(T given) {
        float value = given;
        u32 wide = __builtin_bit_cast(u32, value);
        if (value != value) bits = 0x7fff;
        else if (TYPE == Type::F16) bits = __builtin_bit_cast(u16, _Float16(value));
        else bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    [[gnu::always_inline]] operator float() const {
        return TYPE == Type::F16 ? float(__builtin_bit_cast(_Float16, bits)) : __builtin_bit_cast(float, u32(bits) << 16);
    }
    Narrow operator-() const { return -float(*this); }
};
template <Type TYPE> struct alignas(4) Pair { Narrow<TYPE> x, y; };

#define EMU_OPERATOR(op) \
    template <Type T> Narrow<T> operator op(Narrow<T> a, Narrow<T> b) { return float(a) op float(b); } \
    template <Type T> Pair<T> operator op(Pair<T> a, Pair<T> b) { return {a.x op b.x, a.y op b.y}; } \
    template <Type T> void operator op##=(Narrow<T> &a, Narrow<T> b) { a = a op b; } \
    template <Type T> void operator op##=(Pair<T> &a, Pair<T> b) { a = a op b; }
EMU_OPERATOR(+) EMU_OPERATOR(-) EMU_OPERATOR(*) EMU_OPERATOR(/)
#define EMU_NARROW_UNARY(name) \
    template <Type T> Narrow<T> h##name(Narrow<T> a) { return math::name(float(a)); } \
    template <Type T> Pair<T> h2##name(Pair<T> a) { return {h##name(a.x), h##name(a.y)}; }
EMU_NARROW_UNARY(exp) EMU_NARROW_UNARY(log) EMU_NARROW_UNARY(sqrt) EMU_NARROW_UNARY(rsqrt) EMU_NARROW_UNARY(sin)
EMU_NARROW_UNARY(cos) EMU_NARROW_UNARY(ceil) EMU_NARROW_UNARY(floor) EMU_NARROW_UNARY(trunc) EMU_NARROW_UNARY(rint)
#define EMU_NARROW_BINARY(name) \
    template <Type T> Narrow<T> __h##name(Narrow<T> a, Narrow<T> b) { return math::name(float(a), float(b)); } \
    template <Type T> Pair<T> __h##name##2(Pair<T> a, Pair<T> b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }
EMU_NARROW_BINARY(max) EMU_NARROW_BINARY(min)
template <Type T> bool __hisnan(Narrow<T> a) { return math::isnan(a); }
template <Type T> bool __hisinf(Narrow<T> a) { return math::isinf(a); }
}  // namespace emu
using __half = emu::Narrow<emu::Type::F16>;
using __half2 = emu::Pair<emu::Type::F16>;
using __nv_bfloat16 = emu::Narrow<emu::Type::BF16>;
using __nv_bfloat162 = emu::Pair<emu::Type::BF16>;

// Threads. Only one runs at a time, so every access is atomic.

inline void __syncthreads(EMU_LINE) { emu_sync_block(line); }
inline void __syncwarp(EMU_LINE) { emu_sync_warp(line); }
inline void __threadfence() {}
inline unsigned __activemask(EMU_LINE) { return emu_active_lanes(line); }
inline unsigned __ballot_sync(unsigned mask, bool value, EMU_LINE) { return emu_ballot(mask, value, line); }
inline int __any_sync(unsigned mask, bool value, EMU_LINE) { return emu_ballot(mask, value, line) != 0; }
inline int __all_sync(unsigned mask, bool value, EMU_LINE) { return emu_ballot(mask, !value, line) == 0; }
#define EMU_SHUFFLE(name, kind) \
    template <class T> T name(unsigned mask, T value, unsigned operand, EMU_LINE) { \
        emu::u64 bits = 0; \
        *reinterpret_cast<T *>(&bits) = value; \
        bits = emu_shuffle(emu::Shuffle::kind, mask, bits, operand, line); \
        return *reinterpret_cast<T *>(&bits); \
    }
EMU_SHUFFLE(__shfl_sync, Index) EMU_SHUFFLE(__shfl_xor_sync, Xor) EMU_SHUFFLE(__shfl_up_sync, Up) EMU_SHUFFLE(__shfl_down_sync, Down)
#define EMU_ATOMIC(name, result) \
    template <class T, class U> T name(T *at, U operand) { T old = *at, value = operand; *at = result; return old; }
EMU_ATOMIC(atomicAdd, old + value) EMU_ATOMIC(atomicSub, old - value) EMU_ATOMIC(atomicExch, value)
EMU_ATOMIC(atomicMax, max(old, value)) EMU_ATOMIC(atomicMin, min(old, value))
EMU_ATOMIC(atomicAnd, old & value) EMU_ATOMIC(atomicOr, old | value) EMU_ATOMIC(atomicXor, old ^ value)
template <class T> T atomicCAS(T *at, T expected, T value) { T old = *at; if (old == expected) *at = value; return old; }
inline size_t __cvta_generic_to_shared(const void *at) { return static_cast<const unsigned char *>(at) - emu_shared(); }

// Barriers in shared memory, and bulk copies.

namespace cooperative_groups {
struct thread_block {};
inline thread_block this_thread_block() { return {}; }
}  // namespace cooperative_groups

namespace cuda {
enum thread_scope { thread_scope_thread, thread_scope_block };
template <thread_scope> struct barrier {
    emu::u64 unused;
    using arrival_token = unsigned;
    arrival_token arrive(EMU_LINE) { return emu_barrier_arrive(this, 1, 0, line); }
    void wait(arrival_token token, EMU_LINE) { emu_barrier_wait(this, token, line); }
    void wait_parity(bool parity, EMU_LINE) { emu_barrier_wait(this, parity, line); }
    void arrive_and_wait(EMU_LINE) { wait(arrive(line), line); }
};
using block_barrier = barrier<thread_scope_block>;
inline void init(block_barrier *barrier, unsigned count) { emu_barrier_init(barrier, count); }

namespace device {
inline unsigned barrier_arrive_tx(block_barrier &barrier, unsigned count, unsigned bytes, EMU_LINE) { return emu_barrier_arrive(&barrier, count, bytes, line); }
inline void barrier_expect_tx(block_barrier &barrier, unsigned bytes, EMU_LINE) { emu_barrier_arrive(&barrier, 0, bytes, line); }
namespace experimental {
inline void fence_proxy_async_shared_cta() {}
inline void cp_async_bulk_tensor_3d_global_to_shared(void *to, const void *map, int x, int y, int z, block_barrier &barrier, EMU_LINE) {
    int corner[] = {x, y, z};
    emu_bulk_load(to, map, corner, 3, &barrier, line);
}
}  // namespace experimental
}  // namespace device
}  // namespace cuda

// Tensor cores.

namespace nvcuda::wmma {
enum Use { matrix_a, matrix_b, accumulator };
enum layout_t { row_major, col_major, mem_row_major = row_major, mem_col_major = col_major };
namespace precision { struct tf32; }
inline float __float_to_tf32(float value) { return emu_round_to_tf32(value); }

template <class T> struct Stored { using As = float; static constexpr emu::Type TYPE = emu::Type::F32; };
template <> struct Stored<precision::tf32> { using As = float; static constexpr emu::Type TYPE = emu::Type::TF32; };
template <emu::Type T> struct Stored<emu::Narrow<T>> { using As = emu::Narrow<T>; static constexpr emu::Type TYPE = T; };

template <Use USE, int M, int N, int K, class T, layout_t LAYOUT = row_major> struct fragment {
    using Value = typename Stored<T>::As;
    static constexpr layout_t layout = LAYOUT;
    static constexpr int rows = USE == matrix_b ? K : M, columns = USE == matrix_a ? K : N, num_elements = rows * columns / 32;
    Value x[num_elements];
    operator emu::Fragment() const { return {const_cast<Value *>(x), Stored<T>::TYPE, rows, columns}; }
};

template <class F> void fill_fragment(F &fragment, typename F::Value value) { for (auto &own : fragment.x) own = value; }
template <class F> void load_matrix_sync(F &fragment, const typename F::Value *from, unsigned stride, layout_t layout = F::layout, EMU_LINE) {
    emu_wmma_move(fragment, const_cast<typename F::Value *>(from), stride, layout == col_major, false, line);
}
template <class F> void store_matrix_sync(typename F::Value *to, const F &fragment, unsigned stride, layout_t layout, EMU_LINE) {
    emu_wmma_move(fragment, to, stride, layout == col_major, true, line);
}
inline void mma_sync(emu::Fragment d, emu::Fragment a, emu::Fragment b, emu::Fragment c, EMU_LINE) { emu_wmma_multiply(d, a, b, c, line); }
}  // namespace nvcuda::wmma
