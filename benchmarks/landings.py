"""Landings and vetoes on `arcade`. Usage: python benchmarks/landings.py [teacher] [recover]"""

from common import evaluate_policy, format_landing_count, get_held_out_seeds, print_table, run_selected_benchmarks


def measure_teacher() -> None:
    rows = []
    for policy, episode_count in (("mpc", 3000), ("mpc-published", 300)):
        seeds = get_held_out_seeds(episode_count)
        report = evaluate_policy(f"{policy}-late", policy, shield="off", seeds=seeds, faults="0.4", fault_at="0-60")
        rows.append((policy, "classic, x0.4 at 0-60 s", format_landing_count(report["total"])))
    seeds = get_held_out_seeds(1500)
    for policy, map_name in (("mpc", "ridges"), ("mpc", "random"), ("nano", "ridges")):
        report = evaluate_policy(
            f"{policy}-{map_name}", policy, shield="off", seeds=seeds, faults="random", map=map_name
        )
        rows.append((policy, f"{map_name}, random faults", format_landing_count(report["total"])))
    print_table(("Pilot, with no shield", "Flights", "Landed"), rows)


def measure_recover() -> None:
    """Run every policy on the same episodes, under the recover shield."""
    episode_sets = {
        "published": {"faults": "1,0.7,0.4", "seeds": get_held_out_seeds(102)},
        "random": {"faults": "random", "seeds": get_held_out_seeds(300)},
    }
    rows = []
    for policy in ("mpc", "nano", "random", "worst", *(f"constant:{action}" for action in range(9))):
        row = [policy]
        for name, options in episode_sets.items():
            report = evaluate_policy(f"recover-{policy.replace(':', '')}-{name}", policy, shield="recover", **options)
            row += [format_landing_count(report["total"]), f"{report['total']['veto_rate']:.2%}"]
        rows.append(row)
    print_table(("Pilot", "Published faults: landed", "Vetoed", "Random faults: landed", "Vetoed"), rows)


if __name__ == "__main__":
    run_selected_benchmarks(measure_teacher, measure_recover)
