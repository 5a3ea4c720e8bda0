# From the top of the checkout: docker build --file deploy/Dockerfile --tag rankstore .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path rankstore --root /installed

FROM debian:bookworm-slim
# For an upstream behind TLS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /installed/bin/rankstore /usr/local/bin/
USER 65534:65534
ENV RANKSTORE_LISTEN=0.0.0.0:29500 RANKSTORE_ADMIN=0.0.0.0:29501
# A blank token keeps the server from starting until it is given one.
ENV RANKSTORE_TOKEN=
EXPOSE 29500 29501
ENTRYPOINT ["rankstore"]
CMD ["serve"]
