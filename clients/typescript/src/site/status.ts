/** A site's view of a federated session, and whether this client can take part in it. */

import type { Status } from "../api.js";
import { GradwireError, invalid, quoted } from "../errors.js";

/** The OpenAPI file leaves these parts of a status open. */
export type SiteStatus = Status & {
  site: { client: string };
  settings: { tied: Record<string, string>; federation: { sample: unknown; secure: unknown } };
};

export function usable(status: Status): SiteStatus {
  const session = `session ${quoted(status.name)}`;
  if (!status.mode) {
    throw new GradwireError("conflict", `${session} is not federated, so it has no rounds`);
  }
  if ((status as SiteStatus).settings.federation.secure) {
    const message = `${session} uses secure aggregation, which this client lacks; join it with the Python SDK`;
    throw new GradwireError("conflict", message);
  }
  if (!status.site) {
    throw invalid("rounds() needs the option `client`, unless a token gives the name");
  }
  return status as SiteStatus;
}

export function admits({ tensors, round, site }: SiteStatus): boolean {
  if (Object.keys(tensors).length === 0) {
    return false;
  }
  if (!round) {
    return true;
  }
  const hasRoom = round.contributions.length < (round.most_each ?? Infinity);
  return hasRoom && (round.cohort === null || round.cohort.includes(site.client));
}
