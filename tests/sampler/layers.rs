//! Each folder of src is a layer, and imports only from itself and from those below it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each folder's number, from the `// Layer N` that opens its mod.rs. The binary sees only the public API.
fn layers(src: &Path) -> BTreeMap<String, u32> {
    let names = fs::read_dir(src).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let number = |name: &str| {
        let source = fs::read_to_string(src.join(name).join("mod.rs")).ok()?;
        source.lines().next()?.strip_prefix("// Layer ")?.parse().ok()
    };
    names
        .filter(|name| name != "bin" && name != "lib.rs")
        .map(|name| {
            let number =
                number(&name).unwrap_or_else(|| panic!("src/{name}/mod.rs must open with `// Layer N`"));
            (name, number)
        })
        .collect()
}

/// Words and single marks, without comments: docs may link upward.
fn tokens(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    for line in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next() {
            let word = rest.find(|c| !is_word(c)).unwrap_or(rest.len());
            let (token, after) = rest.split_at(word.max(first.len_utf8()));
            tokens.push(token);
            rest = after.trim_start();
        }
    }
    tokens
}

/// The first segment of a path, or of each path in a `{...}` group.
fn heads<'a>(path: &[&'a str]) -> Vec<&'a str> {
    if path[0] != "{" {
        return vec![path[0]];
    }
    let (mut heads, mut depth) = (Vec::new(), 0);
    for pair in path.windows(2) {
        depth += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        match (depth, pair[0]) {
            (0, _) => break,
            (1, "{" | ",") if pair[1] != "}" => heads.push(pair[1]),
            _ => {}
        }
    }
    heads
}

/// What a file that is `depth` modules deep takes from the crate's root.
fn root_names(source: &str, depth: usize) -> Vec<&str> {
    let tokens = tokens(source);
    let roots = [vec!["crate", ":", ":"], ["super", ":", ":"].repeat(depth)];
    let paths = (0..tokens.len()).flat_map(|at| roots.iter().map(move |root| (at, root)));
    paths.filter_map(|(at, root)| tokens[at..].strip_prefix(&root[..])).flat_map(heads).collect()
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path)),
    }
}

/// Each import of a folder that is not lower, or of a name that lib.rs exports again, as `FILE: NAME`.
fn wrong_imports(src: &Path) -> Vec<String> {
    let (layers, mut found) = (layers(src), Vec::new());
    for (own, number) in &layers {
        for file in rust_files(src.join(own)) {
            let (path, source) = (file.strip_prefix(src).unwrap(), fs::read_to_string(&file).unwrap());
            let depth = path.iter().filter(|&part| part != "mod.rs").count();
            let is_wrong = |&name: &&str| name != own && layers.get(name).is_none_or(|other| other >= number);
            let wrong = root_names(&source, depth).into_iter().filter(is_wrong);
            found.extend(wrong.map(|name| format!("{}: {name}", path.display())));
        }
    }
    found
}

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

#[test]
fn no_import_points_up_a_layer_or_goes_through_the_root() {
    assert!((2..=14).contains(&layers(&src()).len()), "src must stay a short listing");
    assert_eq!(wrong_imports(&src()), [""; 0]);
}

#[test]
fn a_planted_import_is_found_however_it_is_written() {
    for (path, source, found) in [
        ("backend/cpu/scan.rs", "use crate::generating::engine::Engine;", Some("generating")),
        (
            "backend/new.rs",
            "use crate::{\n base::Error,\n cuda::{Stream, text},\n running::X,\n};",
            Some("running"),
        ),
        ("rules/new.rs", "fn f(_: super::super::running::Stats) {}", Some("running")),
        ("wire/new.rs", "use crate::models::Llama;", Some("models")),
        ("serve/new.rs", "use crate::Error;", Some("Error")),
        ("serve/new.rs", "use crate::*;", Some("*")),
        ("rules/new.rs", "/// [`crate::Sampler`]\nuse super::text;\nuse crate::base::Error;", None),
    ] {
        let copy = tempfile::tempdir().unwrap();
        for (name, number) in layers(&src()) {
            fs::create_dir_all(copy.path().join(&name).join("cpu")).unwrap();
            fs::write(copy.path().join(name).join("mod.rs"), format!("// Layer {number}")).unwrap();
        }
        fs::write(copy.path().join(path), source).unwrap();
        assert_eq!(wrong_imports(copy.path()), Vec::from_iter(found.map(|name| format!("{path}: {name}"))));
    }
}
