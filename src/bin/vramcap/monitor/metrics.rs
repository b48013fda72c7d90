//! The groups' figures in Prometheus's text format.

use std::io;

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, Result, TextEncoder};
use vramcap_core::ledger::Kind;
use vramcap_core::snapshot::Snapshot;

use super::health::Checkup;

type DeviceGauge = (&'static str, &'static str, fn(&Snapshot) -> u64);

const DEVICE_GAUGES: [DeviceGauge; 8] = [
    (
        "used_bytes",
        "Device memory that the group holds.",
        |device| device.used,
    ),
    (
        "limit_bytes",
        "The ceiling that is enforced; the whole card with no cap.",
        |device| device.limit,
    ),
    (
        "peak_bytes",
        "The highest use since the group began.",
        |device| device.peak,
    ),
    (
        "advertised_bytes",
        "The total that programs are shown.",
        |device| device.total,
    ),
    ("device_bytes", "The real size of the device.", |device| {
        device.real_total
    }),
    (
        "spilled_bytes",
        "Host memory that stands in for device memory.",
        |device| device.spilled,
    ),
    (
        "spilled_peak_bytes",
        "The most that was spilled at once.",
        |device| device.spilled_peak,
    ),
    (
        "largest_refused_bytes",
        "The largest request that was refused.",
        |device| device.largest_refused,
    ),
];

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("vramcap")
}

/// A group that could not be read has only `vramcap_healthy`, at 0.
pub fn render(groups: &[(String, io::Result<Checkup>)]) -> Result<String> {
    // Made anew for each scrape, so that a group's series end with it.
    let registry = Registry::new();
    let gauge = |name, help, labels: &[&str]| -> Result<GaugeVec> {
        let gauge = GaugeVec::new(options(name, help), labels)?;
        registry.register(Box::new(gauge.clone()))?;
        Ok(gauge)
    };
    gauge("build_info", "The version of vramcap.", &["version"])?
        .with_label_values(&[env!("CARGO_PKG_VERSION")])
        .set(1.0);
    let healthy = gauge("healthy", "1 if /healthz passes the group.", &["group"])?;
    let members = gauge("members", "Living processes in the group.", &["group"])?;
    let unrecovered = gauge(
        "unrecovered_refusal_seconds",
        "Seconds of the health window that have an unrecovered refusal.",
        &["group"],
    )?;
    let mut devices = Vec::new();
    for (name, checkup) in groups {
        let is_healthy = matches!(checkup, Ok(found) if found.complaint.is_none());
        healthy.with_label_values(&[name]).set(is_healthy.into());
        let Ok(found) = checkup else { continue };
        members
            .with_label_values(&[name])
            .set(found.group.members.len() as f64);
        unrecovered
            .with_label_values(&[name])
            .set(found.unrecovered_seconds as f64);
        devices.extend(
            found
                .group
                .devices
                .iter()
                .map(|device| (name.as_str(), device)),
        );
    }

    for (name, help, figure) in DEVICE_GAUGES {
        let gauge = gauge(name, help, &["group", "device"])?;
        for (group, device) in &devices {
            gauge
                .with_label_values(&[*group, &device.uuid])
                .set(figure(device) as f64);
        }
    }
    let info = gauge(
        "device_info",
        "The index and name that nvidia-smi shows for the device.",
        &["group", "device", "index", "name"],
    )?;
    let by_kind = gauge(
        "used_by_kind_bytes",
        "Device memory that the group holds, by kind.",
        &["group", "device", "kind"],
    )?;
    let refusals = IntCounterVec::new(
        options(
            "refusals_total",
            "Requests refused by vramcap or the driver, recovered or not.",
        ),
        &["group", "device"],
    )?;
    registry.register(Box::new(refusals.clone()))?;
    for (group, device) in devices {
        let (uuid, index) = (device.uuid.as_str(), device.index.to_string());
        info.with_label_values(&[group, uuid, &index, &device.name])
            .set(1.0);
        refusals
            .with_label_values(&[group, uuid])
            .inc_by(device.refusals);
        for kind in Kind::ALL.map(Kind::name) {
            let bytes = device.used_by_kind.get(kind).copied().unwrap_or(0);
            by_kind
                .with_label_values(&[group, uuid, kind])
                .set(bytes as f64);
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
