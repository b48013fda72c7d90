//! The checks that `run` makes for CI, once the command has ended.

use vramcap_core::settings::warnings::{FAIL_IF_PEAK, STRICT};
use vramcap_core::units::Human;
use vramcap_core::units::{Grammar, Identity, PerDevice, ValueError};
use vramcap_report::{Device, Exit, Gate, Report};

use crate::exit::{OWN_FAILURE, PEAK_TOO_HIGH};
use crate::stderr::say;

#[derive(clap::Args)]
pub struct Gates {
    /// Exit 125 if no process used CUDA through vramcap, or if a gate measured nothing
    #[arg(long, env = STRICT, value_parser = clap::builder::FalseyValueParser::new())]
    strict: bool,
    /// Exit 3 if the command succeeds but used more than this: 20GiB, 75% or 0=8GiB,1=4GiB
    #[arg(long, env = FAIL_IF_PEAK, value_name = "SIZE")]
    #[arg(value_parser = parse_peak, allow_hyphen_values = true)]
    fail_if_peak: Option<PerDevice>,
}

fn parse_peak(text: &str) -> Result<PerDevice, ValueError> {
    let grammar = Grammar {
        no_size: "none",
        zero_is_fine: false,
    };
    PerDevice::parse(text, grammar)
}

impl Gates {
    pub fn is_any(&self) -> bool {
        self.strict || self.fail_if_peak.is_some()
    }

    /// Records each gate in `report`, says what is wrong, and gives the exit that follows.
    pub fn judge(
        &self,
        report: &mut Report,
        exit: Exit,
        hooks_fired: bool,
        strays: &[String],
    ) -> Exit {
        let unmeasured = self.unmeasured(report);
        let excess = self.excess(report).filter(|_| exit == Exit::Code(0));
        let strictly = match (hooks_fired, &unmeasured) {
            (false, _) => Some(
                "no hook fired, so nothing was capped or measured: the command did not use a GPU, \
                 or dropped LD_PRELOAD (see `vramcap doctor`)"
                    .into(),
            ),
            (true, _) if !strays.is_empty() => Some(strays.join("; ")),
            (true, Some(why)) if exit == Exit::Code(0) => Some(format!("--fail-if-peak {why}")),
            (true, _) => None,
        };
        let gate = |name: &str, reason: Option<String>| Gate {
            name: name.into(),
            passed: reason.is_none(),
            reason,
        };
        let (strict, peak) = (gate("strict", strictly), gate("fail-if-peak", excess));
        report.gates.extend(self.strict.then(|| strict.clone()));
        report
            .gates
            .extend(self.fail_if_peak.is_some().then(|| peak.clone()));
        for (gate, code) in [(strict, OWN_FAILURE.into()), (peak, PEAK_TOO_HIGH)] {
            if let Some(reason) = gate
                .reason
                .as_ref()
                .filter(|_| report.gates.contains(&gate))
            {
                say(format_args!("--{}: {reason}", gate.name));
                return if exit == Exit::Code(0) {
                    Exit::Code(code)
                } else {
                    exit
                };
            }
        }
        if let Some(why) = unmeasured.filter(|_| exit == Exit::Code(0)) {
            say(format_args!("warning: --fail-if-peak {why}"));
        }
        exit
    }

    fn unmeasured(&self, report: &Report) -> Option<String> {
        let most = self.fail_if_peak.as_ref()?;
        // A reserve puts a card on record before anybody has used it.
        let used = report
            .devices
            .iter()
            .filter(|it| it.peak > 0 || it.others.is_some());
        let used: Vec<Identity> = used.map(|it| it.identity()).collect();
        if !used.iter().any(|card| most.covers(card)) {
            return Some("checked nothing: no GPU that it names was used".into());
        }
        let unused = most
            .selectors()
            .find(|device| !used.iter().any(|card| device.matches(card)))?;
        Some(format!(
            "checked nothing on device {unused}, which was not used"
        ))
    }

    fn excess(&self, report: &Report) -> Option<String> {
        let above = |device: &Device| {
            let most = self.fail_if_peak.as_ref()?.bytes(&device.identity())?;
            let [peak, excess, most] = [
                device.peak,
                device.peak.checked_sub(most).filter(|it| *it > 0)?,
                most,
            ]
            .map(Human);
            Some(format!(
                "GPU {} peaked at {peak}, which is {excess} above {most}",
                device.index
            ))
        };
        let each: Vec<String> = report.devices.iter().filter_map(above).collect();
        (!each.is_empty()).then(|| each.join("; "))
    }
}
