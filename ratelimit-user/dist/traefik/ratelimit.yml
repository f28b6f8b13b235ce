# Dynamic configuration, for Traefik's file provider. Add the middleware ratelimit@file to each router or entry point,
# before any that rewrites the path.
#
# Behind a CDN, list its ranges in the entry point's forwardedHeaders.trustedIPs, and in the gate's trusted_proxy_files.
# While the gate is down, Traefik answers 500.

http:
  middlewares:
    ratelimit:
      chain:
        middlewares: [ratelimit-true-target, ratelimit-ask]

    # A CDN passes these on as its visitor wrote them, and Traefik would give them to the gate in place of the real ones.
    ratelimit-true-target:
      headers:
        customRequestHeaders:
          X-Forwarded-Uri: ""
          X-Forwarded-Method: ""

    ratelimit-ask:
      forwardAuth:
        address: http://127.0.0.1:9716/check
        # Keeps the X-Forwarded-For of a CDN that the entry point trusts.
        trustForwardHeader: true
        # Traefik cannot add these to a passing response. The application gets them with the request, and can.
        authResponseHeaders:
          - X-RateLimit-Limit
          - X-RateLimit-Remaining
          - X-RateLimit-Reset
          - RateLimit
          - RateLimit-Policy
