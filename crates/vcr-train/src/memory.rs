//! The allocator's settings.

/// Makes the allocator keep freed memory. By default glibc hands each large tensor back to the
/// system, and a training step on the CPU then spends much of its time on page faults. The
/// `vcr-train` command calls this when it computes on the CPU, and so should a program of your own.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes two integers and locks the allocator while it applies them.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
        // Any other arena maps blocks above 64 MB anew, and its free space serves no other thread.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
