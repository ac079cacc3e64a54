//! The table of results. Less is better in every row.

pub fn heading() {
    println!("{:<52} {:>24} {:>24} {:>7}", "median (least to most)", "vmrun", "microsandbox", "ratio");
}

/// `theirs` is empty where there is nothing to compare with.
pub fn row(title: &str, ours: &[f64], theirs: &[f64]) {
    let ratio = if theirs.is_empty() { String::new() } else { format!("{:.1}x", median(theirs) / median(ours)) };
    println!("{title:<52} {:>24} {:>24} {ratio:>7}", cell(ours), cell(theirs));
}

fn cell(values: &[f64]) -> String {
    let shown = |value: f64| if value < 100.0 { format!("{value:.1}") } else { format!("{value:.0}") };
    match sorted(values)[..] {
        [] => String::new(),
        [only] => shown(only),
        [least, .., most] => format!("{} ({} to {})", shown(median(values)), shown(least), shown(most)),
    }
}

fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}
