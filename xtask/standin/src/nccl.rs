//! `libnccl`'s point-to-point copies, between two cards.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};

use crate::card::{CARD, variable};
use crate::copies::{download, upload};
use crate::emulator::fault;
use crate::{SUCCESS, answer, log};

const SYSTEM_ERROR: i32 = 2;
/// By the numbers of `ncclDataType_t`.
const VALUE_BYTES: [usize; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];

#[repr(C)]
struct UniqueId([u64; 16]);

/// A group's id, and a rank in it.
type Member = (u64, i32);

/// What each member has sent, and no other has yet received.
static SENT: Mutex<BTreeMap<Member, VecDeque<Vec<u8>>>> = Mutex::new(BTreeMap::new());
static HAS_SENT: Condvar = Condvar::new();

export! {
    ncclGetUniqueId: (id: *mut UniqueId) {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        id.write_unaligned(UniqueId([NEXT.fetch_add(1, Relaxed); 16]));
        SUCCESS
    }
    ncclCommInitRank: (member: *mut *mut Member, _: i32, id: UniqueId, rank: i32) {
        answer(member, Box::into_raw(Box::new((id.0[0], rank))))
    }
    ncclSend: (from: usize, count: usize, kind: u32, _: i32, member: &Member) {
        if CARD.computes() {
            let mut bytes = vec![0; count * VALUE_BYTES[kind as usize]];
            download(bytes.as_mut_ptr(), from, bytes.len());
            SENT.lock().unwrap().entry(*member).or_default().push_back(bytes);
            HAS_SENT.notify_all();
        }
        log("send")
    }
    ncclRecv: (to: usize, count: usize, kind: u32, peer: i32, member: &Member) {
        if variable("STANDIN_BREAK_NCCL", 0) == 1 {
            return SYSTEM_ERROR;
        }
        if CARD.computes() {
            let bytes = next_from((member.0, peer));
            if bytes.len() != count * VALUE_BYTES[kind as usize] {
                fault(0, "a receive is not as long as its send");
            }
            upload(to, bytes.as_ptr(), bytes.len());
        }
        SUCCESS
    }
}

fn next_from(sender: Member) -> Vec<u8> {
    let mut sent = SENT.lock().unwrap();
    loop {
        if let Some(bytes) = sent.entry(sender).or_default().pop_front() {
            return bytes;
        }
        sent = HAS_SENT.wait(sent).unwrap();
    }
}
