//! Runs in a worker, and dumps its flight recorder while another thread holds the GIL.
//!
//! PyTorch's Python bindings need the GIL, and its C++ functions do not. It has no C interface, so they are found by
//! their mangled names, which fix their signatures and that their strings are libstdc++'s.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::mpsc;

use rustix::net::{RecvFlags, SendFlags};

const LEGACY_NCCL: &CStr = c"_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb";
const UNNAMED: &CStr = c"_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb";
const NAMED: &CStr =
    c"_ZN4c10d18dump_fr_trace_jsonEbbRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
const DELETE: &CStr = c"_ZdlPv";
const LONGEST_NAME: usize = 64;

/// libstdc++'s `std::string`. It keeps up to 15 bytes within itself, and more on the heap.
#[repr(C)]
struct CppString {
    data: *mut u8,
    length: usize,
    rest: [usize; 2],
}

/// A symbol of a library that is loaded already.
fn find(library: &CStr, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: Both are C strings. The handle is never closed, so the symbol stays.
    let symbol = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            handle
        } else {
            libc::dlsym(handle, name.as_ptr())
        }
    };
    (!symbol.is_null()).then_some(symbol)
}

/// `None` if this PyTorch has no such recorder.
fn dump(recorder: &[u8]) -> Option<Vec<u8>> {
    type Unnamed = unsafe extern "C-unwind" fn(bool, bool) -> CppString;
    type Named = unsafe extern "C-unwind" fn(bool, bool, &CppString) -> CppString;
    type Delete = unsafe extern "C" fn(*mut u8);
    let (cpu, cuda) = (c"libtorch_cpu.so", c"libtorch_cuda.so");
    let delete = find(cpu, DELETE)?;
    let unnamed = match recorder {
        b"nccl-legacy" => Some(find(cuda, LEGACY_NCCL)?),
        b"gloo" => find(cpu, UNNAMED),
        _ => None,
    };
    let mut name = [recorder, b"\0"].concat();
    let name = CppString {
        data: name.as_mut_ptr(),
        length: recorder.len(),
        rest: [recorder.len(), 0],
    };
    // SAFETY: A mangled name gives the function's signature, and a string is returned in memory as this struct is.
    // The name is only read. A text that does not fit within the string is on the heap, and is ours to delete.
    unsafe {
        let text = match unnamed {
            Some(dump) => std::mem::transmute::<*mut c_void, Unnamed>(dump)(true, false),
            None => {
                std::mem::transmute::<*mut c_void, Named>(find(cpu, NAMED)?)(true, false, &name)
            }
        };
        (text.length > 15).then(|| {
            let copy = std::slice::from_raw_parts(text.data, text.length).to_vec();
            std::mem::transmute::<*mut c_void, Delete>(delete)(text.data);
            copy
        })
    }
}

/// Rust aborts the process when it catches a C++ exception, so this ends the unwinding before that.
struct Trap(Option<mpsc::Sender<Option<Vec<u8>>>>);

impl Drop for Trap {
    fn drop(&mut self) {
        if self.0.take().is_some() {
            loop {
                std::thread::park();
            }
        }
    }
}

/// It fails if PyTorch throws, as it does on a thread's name that is no UTF-8.
fn dump_safely(recorder: Vec<u8>) -> Result<Option<Vec<u8>>, ()> {
    let (sender, receiver) = mpsc::channel();
    let dumping = move || {
        let mut trap = Trap(Some(sender));
        let dumped = dump(&recorder);
        trap.0.take().map(|sender| sender.send(dumped));
    };
    std::thread::Builder::new()
        .name("rankstore-probe".into())
        .spawn(dumping)
        .map_err(drop)?;
    receiver.recv().map_err(drop)
}

/// A script may close all descriptors, and this one's number is then another's.
struct Socket<'a> {
    descriptor: BorrowedFd<'a>,
    inode: Option<u64>,
}

impl Socket<'_> {
    fn inode(descriptor: BorrowedFd<'_>) -> Option<u64> {
        rustix::fs::fstat(descriptor).ok().map(|stat| stat.st_ino)
    }

    fn checked(&self) -> Option<BorrowedFd<'_>> {
        (Self::inode(self.descriptor)? == self.inode?).then_some(self.descriptor)
    }

    fn receive(&self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let receive = || {
            self.checked()
                .map(|socket| rustix::net::recv(socket, &mut bytes[..], RecvFlags::WAITALL))
                .transpose()
        };
        let (received, _) = rustix::io::retry_on_intr(receive).ok()??;
        (received == length).then_some(bytes)
    }

    fn question(&self) -> Option<Vec<u8>> {
        let length = u32::from_be_bytes(self.receive(4)?.try_into().ok()?);
        self.receive(Some(length as usize).filter(|length| *length <= LONGEST_NAME)?)
    }

    fn answer(&self, dump: &[u8]) -> Option<()> {
        let framed = [&u32::try_from(dump.len()).ok()?.to_be_bytes(), dump].concat();
        let mut rest = &framed[..];
        while !rest.is_empty() {
            rest = &rest[rustix::net::send(self.checked()?, rest, SendFlags::NOSIGNAL).ok()?..];
        }
        Some(())
    }
}

/// Answers the agent on this socket, until that is shut down. It gives 0, or 1 if PyTorch has failed.
///
/// # Safety
///
/// The descriptor is open.
#[unsafe(no_mangle)]
unsafe extern "C" fn rankstore_serve_recorder(descriptor: c_int) -> c_int {
    if descriptor < 0 {
        return 0;
    }
    // SAFETY: It is open now, and each use checks that it is still the same.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let socket = Socket {
        descriptor,
        inode: Socket::inode(descriptor),
    };
    while let Some(recorder) = socket.question() {
        let Ok(dumped) = dump_safely(recorder) else {
            return 1;
        };
        if socket.answer(&dumped.unwrap_or_default()).is_none() {
            break;
        }
    }
    0
}
