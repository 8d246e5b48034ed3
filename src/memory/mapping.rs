//! A file with no name, mapped so that other processes can map it too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use memmap2::{MmapOptions, MmapRaw};

use super::fork::Lock;

/// Every live mapping by its address. Other libraries hand back pointers into the middle of one.
static LIVE: Lock<BTreeMap<usize, Weak<Mapping>>> = Lock::new(BTreeMap::new());
/// The latest mapping of each file.
static BY_FILE: Lock<BTreeMap<FileId, Weak<Mapping>>> = Lock::new(BTreeMap::new());

/// A device and an inode.
type FileId = (u64, u64);

/// The start of a file that cannot shrink. The system frees the file with its last holder in any process.
#[cfg_attr(not(unix), allow(dead_code))]
pub(crate) struct Mapping {
    map: MmapRaw,
    file: File,
    id: Option<FileId>,
    is_lent: AtomicBool,
}

#[cfg_attr(not(unix), allow(dead_code))]
impl Mapping {
    /// `len` zeroed bytes, which is not 0.
    pub(super) fn create(len: usize) -> io::Result<Arc<Self>> {
        Self::new(system::create(len as u64)?, len, false)
    }

    /// The first `len` bytes of another process's file.
    pub(super) fn open(file: File, len: usize) -> io::Result<Arc<Self>> {
        // In this order, the size cannot fall after it is checked.
        system::check_cannot_shrink(&file)?;
        match file.metadata()?.len() {
            size if size < len as u64 => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("it holds {size} bytes, and {len} are claimed"),
            )),
            _ => Self::of_file(&file, len).map_or_else(|| Self::new(file, len, true), Ok),
        }
    }

    fn new(file: File, len: usize, is_lent: bool) -> io::Result<Arc<Self>> {
        let map = MmapOptions::new().len(len).map_raw(&file)?;
        let (id, is_lent) = (system::id(&file), AtomicBool::new(is_lent));
        let mapping = Arc::new(Self { map, file, id, is_lent });
        id.inspect(|&id| _ = BY_FILE.with(|known| known.insert(id, Arc::downgrade(&mapping))));
        LIVE.with(|live| live.insert(mapping.ptr().addr(), Arc::downgrade(&mapping)));
        Ok(mapping)
    }

    /// A live mapping of the file's first `len` bytes, so that many parts of it cost one descriptor.
    fn of_file(file: &File, len: usize) -> Option<Arc<Self>> {
        let id = system::id(file)?;
        let mapping = BY_FILE.with(|known| known.get(&id)?.upgrade())?;
        Some(mapping).filter(|it| it.map.len() >= len).inspect(|it| _ = it.lend())
    }

    /// The mapping that holds the `len` bytes at `ptr`, and their offset in it.
    pub(crate) fn find(ptr: *const u8, len: usize) -> Option<(Arc<Self>, usize)> {
        // A drop takes the lock, so the mapping is not let go of inside it.
        let mapping = LIVE.with(|live| live.range(..=ptr.addr()).next_back()?.1.upgrade())?;
        let offset = ptr.addr() - mapping.ptr().addr();
        (len != 0 && len <= mapping.map.len().saturating_sub(offset)).then_some((mapping, offset))
    }

    pub(super) fn ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The file, for another process.
    pub(crate) fn lend(&self) -> &File {
        self.is_lent.store(true, Ordering::Release);
        &self.file
    }

    /// Whether another process may have the memory.
    pub(super) fn is_lent(&self) -> bool {
        self.is_lent.load(Ordering::Acquire)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        LIVE.with(|live| live.remove(&self.ptr().addr()));
        BY_FILE.with(|known| {
            let id = self.id.filter(|id| known.get(id).is_some_and(|it| it.strong_count() == 0));
            id.and_then(|id| known.remove(&id))
        });
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod system {
    use std::fs::File;
    use std::io;
    use std::os::fd::{AsRawFd, FromRawFd};

    pub(super) fn create(len: u64) -> io::Result<File> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name ends with a zero. The C library has no wrapper for this before glibc 2.27.
        let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"arrow-device".as_ptr(), flags) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else has it.
        let file = unsafe { File::from_raw_fd(fd as _) };
        file.set_len(len)?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the descriptor is open, and this command takes an integer.
        match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) } {
            0 => Ok(file),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(super) fn id(file: &File) -> Option<super::FileId> {
        use std::os::unix::fs::MetadataExt;
        file.metadata().ok().map(|found| (found.dev(), found.ino()))
    }

    /// Reading past the end of a file that has shrunk would kill the process.
    pub(super) fn check_cannot_shrink(file: &File) -> io::Result<()> {
        // SAFETY: the descriptor is open, and this command takes no argument.
        let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
        if seals >= 0 && seals & libc::F_SEAL_SHRINK != 0 {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not sealed against shrinking"))
    }
}

#[cfg(all(unix, not(any(target_os = "linux", target_os = "android"))))]
mod system {
    use std::fs::File;
    use std::io;
    use std::os::fd::FromRawFd;

    pub(super) fn create(len: u64) -> io::Result<File> {
        // macOS allows 31 bytes. A forked child repeats its parent's random numbers.
        let name = format!("/ad{:x}-{:x}\0", std::process::id(), fastrand::u64(..));
        let flags = libc::O_RDWR | libc::O_CREAT | libc::O_EXCL;
        // SAFETY: the name ends with a zero.
        let fd = unsafe { libc::shm_open(name.as_ptr().cast(), flags, 0o600) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the name ends with a zero. The descriptor is new, and nothing else has it.
        let file = unsafe {
            libc::shm_unlink(name.as_ptr().cast());
            File::from_raw_fd(fd)
        };
        file.set_len(len).map(|()| file)
    }

    /// macOS gives all shared memory the same inode.
    pub(super) fn id(_: &File) -> Option<super::FileId> {
        None
    }

    /// Only Linux can be asked.
    pub(super) fn check_cannot_shrink(_: &File) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(not(unix))]
mod system {
    use std::fs::File;
    use std::io;

    pub(super) fn create(_: u64) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn id(_: &File) -> Option<super::FileId> {
        None
    }

    pub(super) fn check_cannot_shrink(_: &File) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
