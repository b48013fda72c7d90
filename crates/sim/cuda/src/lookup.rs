//! What works without `cuInit`: finding functions, the version, and the names of errors.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vramcap_sim_api::{Address, CUDA_VERSION, Error, In, Out, Result, Text, is_per_thread};
use vramcap_sim_card::complain;

use crate::exports::{EXPORTS, Export};

const PER_THREAD_FLAG: u64 = 2;
const FOUND: u32 = 0;
const UNKNOWN_NAME: u32 = 1;
const VERSION_TOO_OLD: u32 = 2;

/// The function, or the status that says why there is none.
type Answer = std::result::Result<Address, u32>;

fn is_form_of(export: &Export, name: &str) -> bool {
    let suffix = export.name.strip_prefix(name);
    !name.contains('_') && suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('_'))
}

fn search(name: &str, version: i32, flags: u64) -> Result<Answer> {
    if version > CUDA_VERSION || flags > 3 {
        return Err(Error::InvalidValue);
    }
    let forms: Vec<_> = EXPORTS
        .iter()
        .filter(|export| is_form_of(export, name))
        .collect();
    let per_thread =
        flags & PER_THREAD_FLAG != 0 && forms.iter().any(|form| is_per_thread(form.name));
    let newest = forms
        .iter()
        .filter(|form| is_per_thread(form.name) == per_thread && form.version <= version)
        .max_by_key(|form| form.version);
    let why_not = if forms.is_empty() {
        UNKNOWN_NAME
    } else {
        VERSION_TOO_OLD
    };
    Ok(newest.map(|form| (form.address)()).ok_or(why_not))
}

pub fn find(name: Text, found: Out<Address>, version: i32, flags: u64, status: Out<u32>) -> Result {
    let answer = search(name.get()?, version, flags)?;
    found.set(answer.unwrap_or(0))?;
    status.offer(answer.err().unwrap_or(FOUND));
    Ok(())
}

pub fn find_v1(name: Text, found: Out<Address>, version: i32, flags: u64) -> Result {
    let answer = search(name.get()?, version, flags)?;
    found.set(answer.unwrap_or(0))?;
    answer.map(drop).map_err(|_| Error::NotFound)
}

/// The private tables are undocumented, so every id is unknown here. NVIDIA's runtime asks for
/// one as it starts, and then fails with an error that hides the cause.
pub fn export_table(table: Out<Address>, _id: In<[u8; 16]>) -> Result {
    static SAID: AtomicBool = AtomicBool::new(false);
    let callers = callers();
    // NVRTC asks too, but compiles without the tables.
    let is_nvrtc = callers.iter().any(|it| it.contains("/libnvrtc"));
    if !is_nvrtc && !SAID.swap(true, Relaxed) {
        let (who, way_out) = match in_a_wheel(&callers) {
            Some(wheel) => (wheel, "run that step on the CPU, or use a GPU"),
            None => (
                "code such as TensorRT, cuDNN or NCCL".into(),
                "build your own with -cudart=shared, or run that step on the CPU",
            ),
        };
        complain(&format!(
            "the driver's private tables were asked for, and are not simulated: {who} has \
             NVIDIA's runtime linked in statically, and needs a real GPU; {way_out}"
        ));
    }
    table.set(0)?;
    Err(Error::InvalidValue)
}

/// Names the innermost library that came with a Python package, which its user cannot build another
/// way. It may be one of NVIDIA's, such as cuDNN, and is then put down to the framework that called it.
fn in_a_wheel(callers: &[String]) -> Option<String> {
    const FRAMEWORKS: [(&str, &str); 3] = [
        ("cupy", "CuPy"),
        ("jax", "JAX"),
        ("onnxruntime", "ONNX Runtime"),
    ];
    let packaged = callers.iter().filter_map(|it| it.rsplit_once("-packages/"));
    // vramcap's own wheel holds the simulated card.
    let mut paths = packaged
        .map(|(_, inside)| inside)
        .filter(|it| !it.starts_with("vramcap"))
        .peekable();
    let innermost = *paths.peek()?;
    let (package, file) = (innermost.split('/').next()?, innermost.rsplit('/').next()?);
    let name = match paths.find_map(|path| FRAMEWORKS.iter().find(|it| path.starts_with(it.0))) {
        Some((_, name)) => (*name).into(),
        None => format!("the Python package {}", package.escape_debug()),
    };
    Some(format!("{name} ({})", file.escape_debug()))
}

/// The file of each frame of this thread's stack, innermost first.
fn callers() -> Vec<String> {
    let mut frames = [std::ptr::null_mut(); 64];
    // SAFETY: the array has room for as many frames as are asked for.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let file = |frame: &*mut libc::c_void| {
        // SAFETY: zeroes are a valid `Dl_info`, and its name is read only once `dladdr` has set it.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(*frame, &mut found) != 0)
                .then(|| CStr::from_ptr(found.dli_fname).to_string_lossy().into())
        }
    };
    frames[..depth as usize].iter().filter_map(file).collect()
}

pub fn driver_version(version: Out<i32>) -> Result {
    version.set(CUDA_VERSION)
}

pub fn error_name(code: i32, name: Out<Address>) -> Result {
    set_text(name, Error::describe(code).map(|(name, _)| name))
}

pub fn error_string(code: i32, text: Out<Address>) -> Result {
    set_text(text, Error::describe(code).map(|(_, text)| text))
}

fn set_text(out: Out<Address>, text: Option<&'static CStr>) -> Result {
    out.set(text.map_or(0, |text| text.as_ptr() as Address))?;
    text.map(drop).ok_or(Error::InvalidValue)
}
