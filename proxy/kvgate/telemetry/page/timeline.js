// What the page remembers of earlier snapshots. The proxy keeps no history.

const CHART_SECONDS = 120;
const RECENT_SECONDS = 60;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

class Timeline {
  #samples = [];

  add(status, seconds) {
    const restarted = status.uptime_seconds < this.#samples.at(-1)?.uptime;
    this.#samples = restarted ? [] : this.#samples.filter((s) => s.seconds >= seconds - CHART_SECONDS);
    const pools = status.upstreams.flatMap((upstream) => upstream.engines.map((engine) => engine.pool));
    this.#samples.push({
      seconds,
      uptime: status.uptime_seconds,
      totals: status.totals,
      pools: new Map(pools.map((pool) => [pool.name, pool])),
    });
  }

  // One figure of one pool, oldest first. Its value is null where it was not known.
  series(poolName, key) {
    const now = this.#samples.at(-1).seconds;
    return this.#samples.map(({ seconds, pools }) => ({
      ageSeconds: now - seconds,
      value: pools.get(poolName)?.[key] ?? null,
    }));
  }

  // How the totals grew in the last minute, or in as much of it as the page has seen.
  recent() {
    const last = this.#samples.at(-1);
    const first = this.#samples.find((sample) => sample.seconds >= last.seconds - RECENT_SECONDS);
    const growth = (kind) =>
      Object.fromEntries(
        Object.entries(last.totals[kind]).map(([key, total]) => [key, total - (first.totals[kind][key] ?? 0)]),
      );
    return { seconds: last.seconds - first.seconds, outcomes: growth("outcomes"), tokens: growth("tokens") };
  }
}
