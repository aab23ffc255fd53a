//! The host's memory: the allocator's settings, and how much there is.

/// Makes the allocator keep freed memory. By default glibc hands each large tensor back to the
/// system, and a training step on the CPU then spends much of its time on page faults. The
/// `vcr-train` command calls this when it computes on the CPU, and so should a program of your own.
pub fn keep_freed_memory() {
    keep_freed_memory_per_thread();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // Any other arena maps blocks above 64 MB anew, and its free space serves no other thread.
    // SAFETY: as below.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// The same for a program that feeds a GPU, whose threads would fight over one arena's lock.
pub fn keep_freed_memory_per_thread() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes two integers and locks the allocator while it applies them.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}

/// The bytes that this process can have: the least of the machine's memory, `ulimit -v` and any
/// control group's limit, which is how Slurm and Docker set theirs.
#[cfg(any(target_os = "linux", target_os = "macos"))]
pub fn memory_limit() -> Option<u64> {
    use std::fs::read_to_string;

    let mut address_space = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the first call writes one `rlimit`, and the others only return a number.
    let [pages, page_size] = unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut address_space);
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| libc::sysconf(name))
    };
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    let group = std::path::PathBuf::from(format!("/sys/fs/cgroup{group}"));
    let of_groups = (group.ancestors())
        .filter_map(|group| read_to_string(group.join("memory.max")).ok()?.trim().parse().ok());
    of_groups.chain([address_space.rlim_cur, u64::try_from(pages * page_size).ok()?]).min()
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn memory_limit() -> Option<u64> {
    None
}
