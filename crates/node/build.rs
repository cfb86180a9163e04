fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(["admin.proto"], ["../../proto"])?;
    let serde = "#[derive(serde::Serialize, serde::Deserialize)]";
    Ok(tonic_prost_build::configure().type_attribute(".", serde).compile_fds(descriptors)?)
}
