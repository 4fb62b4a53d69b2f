mod apt;
mod bpf;
mod shell;
mod toolchain;
fn main() -> anyhow::Result<()> {
    bpf::update()
}
