//! Small kernels, each with one mistake or none, and what the emulator says of them.

use std::ffi::c_void;
use std::process::Command;

use cudarc::driver::result as driver;

use crate::LIBRARY;
use crate::standin::{StandIn, workspace};

/// As CubeCL writes a kernel: 2 blocks of 64 threads, 512 floats of output, and two shared arrays.
const FRAME: &str = r#"
typedef unsigned char uint8;
typedef unsigned int uint32;
struct __align__(16) float_4 { float i_0, i_1, i_2, i_3; };
struct info_st { uint32 static_meta[2]; };
using namespace nvcuda::wmma;
extern "C" __global__ void __launch_bounds__(64)test (float* buffer_0, const __grid_constant__ info_st info) {
extern __shared__ __align__(32) uint8 dynamic_shared_mem[];
// Shared array size: 64, 256 bytes
float *shared_memory_0 = reinterpret_cast<float*>(&dynamic_shared_mem[0]);
// Shared array size: 512, 2048 bytes
float *shared_memory_1 = reinterpret_cast<float*>(&dynamic_shared_mem[256]);
const uint32 t = threadIdx.x, g = blockIdx.x * 64 + t;
fragment<matrix_a, 16, 16, 8, precision::tf32, row_major> a;
BODY
}"#;
const BODY: &str = "KERNEL_BODY";

/// Each thread reads what the one `distance` away has written.
fn swap(between: &str, distance: u32) -> String {
    format!(
        "shared_memory_0[t] = float(t);\n{between}\nbuffer_0[g] = shared_memory_0[t ^ {distance}];"
    )
}

fn barrier(count: u32) -> String {
    format!(
        "auto &b = reinterpret_cast<cuda::barrier<cuda::thread_scope_block>&>(dynamic_shared_mem[256]); \
        if (t == 0) init(&b, {count}); __syncthreads();"
    )
}

/// The findings and the printed text, with the threads in each order. A fault ends the process, so
/// the kernel has one of its own.
fn run(body: &str, capability: &str) -> [(String, String); 2] {
    ["0", "1"].map(|order| {
        let folder = tempfile::tempdir().unwrap();
        let stand_in = StandIn::new(folder.path(), &LIBRARY, &["cuda", "nvrtc"]).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        stand_in.emulate(&mut command, &workspace().join("target/emulator")).unwrap();
        command.env(BODY, body).env("STANDIN_REVERSE", order).env("STANDIN_SM", capability);
        let output =
            command.args(["--ignored", "--nocapture", "launches_a_kernel"]).output().unwrap();
        let log = std::fs::read_to_string(stand_in.log()).unwrap();
        let is_finding =
            |line: &&str| ["fault", "undefined", "note"].iter().any(|own| line.starts_with(own));
        (log.lines().filter(is_finding).collect(), String::from_utf8(output.stdout).unwrap())
    })
}

#[test]
#[ignore = "the other tests here start it"]
fn launches_a_kernel() {
    let source = FRAME.replace("BODY", &std::env::var(BODY).unwrap());
    let ptx = cudarc::nvrtc::compile_ptx(source).unwrap().to_src() + "\0";
    let (mut lengths, mut first) = ([512_u32; 2], [0_f32]);
    // SAFETY: the arguments are those of the frame, and the driver is the stand-in.
    unsafe {
        let mut output = driver::malloc_sync(4096).unwrap();
        let module = driver::module::load_data(ptx.as_ptr().cast()).unwrap();
        let function = driver::module::get_function(module, c"test".into()).unwrap();
        let arguments: &mut [*mut c_void] =
            &mut [(&raw mut output).cast(), (&raw mut lengths).cast()];
        let stream = driver::stream::null();
        driver::launch_kernel(function, (2, 1, 1), (64, 1, 1), 2304, stream, arguments).unwrap();
        driver::memcpy_dtoh_async(&mut first, output, stream).unwrap();
    }
    println!("the first value is {}.", first[0]);
}

#[test]
fn stand_in_computes_what_is_right_without_a_finding() {
    for (body, expected) in [
        (swap("__syncthreads();", 32), 32),
        (swap("__syncwarp();", 1), 1),
        (barrier(64) + &swap("b.arrive_and_wait();", 32), 32),
        (
            "buffer_0[g] = __shfl_xor_sync(-1, float(t), 5) + __shfl_down_sync(-1, float(t), 2);"
                .into(),
            7,
        ),
        ("buffer_0[g] = __float_to_tf32(2049.0f);".into(), 2050),
        ("buffer_0[g] = __nv_bfloat16(257.0f) + __nv_bfloat16(3.0f);".into(), 260),
        ("buffer_0[g] = __half(2049.0f) + __half(3.0f);".into(), 2052),
        ("buffer_0[g] = __hisinf(__half(65520.0f)) + 2 * __hisinf(__half(65519.0f));".into(), 1),
    ] {
        for (findings, printed) in run(&body, "80") {
            let is_right = printed.contains(&format!("the first value is {expected}."));
            assert!(is_right && findings.is_empty(), "{body}\n{findings}{printed}");
        }
    }
}

#[test]
fn stand_in_names_each_mistake() {
    let of_swaps = [
        (swap("", 32), "race between warps"),
        (swap("__syncwarp();", 32), "race between warps"),
        (swap("", 1), "race within a warp"),
        (swap("__syncthreads();", 32) + "\nshared_memory_0[t] = 0.5f;", "race between warps"),
        (barrier(64) + &swap("b.arrive();", 32), "race between warps"),
        (barrier(65) + "b.arrive_and_wait();", "deadlock"),
    ];
    let others = [
        ("buffer_0[t] = float(g);", "race between blocks"),
        ("buffer_0[g + 385] = 1.0f;", "write out of bounds"),
        ("buffer_0[g + 1000] = 1.0f;", "illegal address"),
        ("buffer_0[g] = shared_memory_0[t + 1];", "read out of bounds"),
        ("buffer_0[g] = shared_memory_1[t + 449];", "illegal address"),
        ("buffer_0[g] = shared_memory_0[t];", "nothing has written"),
        ("float l_arr_0[4];\nl_arr_0[t] = 1.0f;", "local array"),
        (
            "float_4 *view = reinterpret_cast<float_4*>(buffer_0); view = (float_4*)(buffer_0 + 1); float_4 v = view[t];",
            "misaligned",
        ),
        (
            "if (t < 32) {\n__syncthreads();\n} else {\n__syncthreads();\n}",
            "another thread is at the barrier",
        ),
        ("if (t != 3) __shfl_sync(-1, t, 0);\n__syncthreads();", "deadlock"),
        ("if (t == 3) return;\n__shfl_xor_sync(-1, t, 1);", "shuffle from a lane that has exited"),
        ("if (t == 3) return;\nload_matrix_sync(a, shared_memory_1, 8);", "fewer than 32 lanes"),
        ("load_matrix_sync(a, shared_memory_1 + 4, 8);", "multiple of 32 bytes"),
        ("load_matrix_sync(a, shared_memory_1, 10);", "multiple of 16 bytes"),
        ("load_matrix_sync(a, shared_memory_1 + t * 8, 8);", "pointers or strides differ"),
        ("load_matrix_sync(a, shared_memory_1, 64);", "illegal address"),
    ];
    for (body, expected) in
        others.map(|(body, finding)| (body.into(), finding)).into_iter().chain(of_swaps)
    {
        for (findings, _) in run(&body, "80") {
            assert!(findings.contains(expected), "{body}\n{findings}");
        }
    }
}

#[test]
fn stand_in_of_turing_has_no_tf32() {
    let body = "fragment<matrix_b, 16, 16, 8, precision::tf32, row_major> b; fragment<accumulator, 16, 16, 8, float> c;
        fill_fragment(a, 1); fill_fragment(b, 2); fill_fragment(c, 3); mma_sync(c, a, b, c);\nbuffer_0[g] = c.x[0];";
    assert!(run(body, "80")[0].1.contains("the first value is 19."));
    assert!(run(body, "75")[0].0.contains("no bf16 and no TF32"));
}
