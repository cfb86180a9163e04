//! Every public function of the driver and of NVML, with the CUDA version that brought it.
//!
//! Each line of the two lists is a version and some names. The driver's versions are those at which
//! `cuGetProcAddress` of driver 595 finds each name. NVML's come from the headers and bindings of the drivers that are
//! simulated: each name has the version of the oldest such driver that has it.

fn functions(list: &'static str) -> impl Iterator<Item = (&'static str, i32)> + Clone {
    list.lines().flat_map(|line| {
        let mut words = line.split(' ');
        let since = words.next().and_then(|version| version.parse().ok()).expect("a version");
        words.map(move |name| (name, since))
    })
}

pub fn cuda() -> impl Iterator<Item = (&'static str, i32)> + Clone {
    functions(include_str!("cuda.txt"))
}

pub fn nvml() -> impl Iterator<Item = (&'static str, i32)> + Clone {
    functions(include_str!("nvml.txt"))
}
