//! Prints the path of a program, after installing it from conda-forge if PATH lacks it.

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [package, version, program] = args.as_slice() else { bail!("usage: locate PACKAGE VERSION PROGRAM") };
    println!("{}", shardgate_launcher::find_program(package, version, program)?.display());
    Ok(())
}
