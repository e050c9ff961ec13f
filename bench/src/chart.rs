//! The throughputs as bars. Each workload has its own scale, since they differ ten thousandfold.

use crate::report::Row;
use crate::servers::Side;

const SIDES: [(Side, &str); 3] =
    [(Side::Shardgate, "#0b7285"), (Side::Mongos, "#e8590c"), (Side::Direct, "#adb5bd")];

const WIDTH: usize = 760;
const BARS_FROM: usize = 250;
const LONGEST_BAR: f64 = 340.0;
const BAR_HEIGHT: usize = 14;

pub fn draw(rows: &[Row]) -> String {
    let mut body = String::from("<text x='16' y='26' font-weight='bold'>Operations a second</text>\n");
    for ((side, colour), x) in SIDES.iter().zip((BARS_FROM..).step_by(110)) {
        body += &format!("<rect x='{x}' y='16' width='12' height='12' fill='{colour}'/>");
        body += &format!("<text x='{}' y='26'>{}</text>\n", x + 18, side.name());
    }
    let mut y = 46;
    for row in rows {
        let bars: Vec<_> =
            SIDES.iter().filter_map(|&(side, colour)| Some((side, colour, row.side(side)?))).collect();
        if bars.len() < 2 {
            continue;
        }
        let best = bars.iter().map(|(.., tally)| tally.rate()).fold(0.0, f64::max);
        let middle = y + bars.len() * BAR_HEIGHT / 2 + 4;
        body += &format!(
            "<text x='{}' y='{middle}' text-anchor='end'>{}</text>\n",
            BARS_FROM - 10,
            row.workload.about
        );
        for (side, colour, tally) in bars {
            let length = (tally.rate() / best * LONGEST_BAR).ceil() as usize;
            let mut label = row.rate(tally);
            if let (Side::Shardgate, Some(mongos)) = (side, row.side(Side::Mongos)) {
                label += &format!(
                    " <tspan font-weight='bold'>({:.1}x mongos)</tspan>",
                    tally.rate() / mongos.rate()
                );
            }
            body += &format!(
                "<rect x='{BARS_FROM}' y='{y}' width='{length}' height='{}' fill='{colour}'/>",
                BAR_HEIGHT - 2
            );
            body += &format!(
                "<text x='{}' y='{}' font-size='11'>{label}</text>\n",
                BARS_FROM + length + 6,
                y + 10
            );
            y += BAR_HEIGHT;
        }
        y += 10;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{y}' viewBox='0 0 {WIDTH} {y}' \
         font-family='sans-serif' font-size='13' fill='#212529'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Tally;
    use crate::workloads::WORKLOADS;

    #[test]
    fn bars_are_in_proportion_to_the_median_rounds() {
        let tally = |side: Side, rates: &[f64]| Tally { rates: rates.into(), ..Tally::new(side.name()) };
        let tallies =
            vec![tally(Side::Mongos, &[100.0, 900.0, 50.0]), tally(Side::Shardgate, &[300.0, 500.0])];
        let chart = draw(&[Row { workload: WORKLOADS[0], tallies }]);
        for part in ["width='340'", "width='85'", "400 <tspan font-weight='bold'>(4.0x mongos)"] {
            assert!(chart.contains(part), "{part} is missing from {chart}");
        }
    }
}
