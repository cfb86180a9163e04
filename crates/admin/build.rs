fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(["admin.proto"], ["../../proto"])?;
    let serde = "#[derive(serde::Serialize, serde::Deserialize)]";
    // A node's JSON may be from an older version, which lacks fields.
    let builder =
        tonic_prost_build::configure().type_attribute(".", serde).message_attribute(".", "#[serde(default)]");
    Ok(builder.btree_map(".").compile_fds(descriptors)?)
}
