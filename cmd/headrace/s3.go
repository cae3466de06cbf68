package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3/gateway"
)

func s3Command() *cobra.Command {
	var engine headrace.Config
	var config gateway.Config
	var certFile, keyFile string
	cmd := &cobra.Command{
		Use:   "s3 DIR",
		Short: "Serve a directory as S3, over RDMA to clients that ask",
		Long: `Serve a directory as S3, until interrupted. Each folder of DIR is a bucket, and
objects are ordinary files.

Clients sign with the credentials that the gateway finds where they would:
AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or else AWS's credentials file.`,
		Example: "  headrace s3 /data\n  headrace s3 /data --listen :9000 --tls-cert cert.pem --tls-key key.pem",
		Args:    takes(1, 1, "one DIR"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if args[0] == "" || strings.Contains(args[0], "://") {
				return usagef("s3 takes a local directory, not %q", args[0])
			}
			config.Encrypt, config.Timeout, config.Logger = engine.Encrypt, engine.Timeout, engine.Logger
			config.RDMADevices, config.RDMA = engine.RDMADevices, engine.RDMA
			if config.Certificate, err = loadCertificate(certFile, keyFile); err != nil {
				return err
			}
			return serveS3(cmd.Context(), args[0], config)
		},
	}
	engineOptions(cmd, &engine)
	option(cmd, &config.Listen, parseGatewayListen, "listen", "HOST:PORT", gateway.DefaultListen, "where to listen; port 0 takes a free one")
	flags := cmd.Flags()
	flags.StringVar(&certFile, "tls-cert", "", "serve HTTPS with the certificate chain in this PEM `FILE`")
	flags.StringVar(&keyFile, "tls-key", "", "the PEM `FILE` of the certificate's private key (default that of --tls-cert)")
	option(cmd, &config.Domain, parseDomain, "domain", "NAME", "localhost", "take the host BUCKET.NAME for a bucket")
	return cmd
}

// parseGatewayListen fills in what is left out from the default, so a bare port stays on loopback.
func parseGatewayListen(text string) (string, error) {
	host, port, _ := net.SplitHostPort(gateway.DefaultListen)
	if _, err := strconv.Atoi(text); err == nil {
		text = net.JoinHostPort(host, text)
	}
	address, err := headrace.ParseAddress(text)
	if _, _, portless := net.SplitHostPort(text); err == nil && portless != nil {
		host, _, _ = net.SplitHostPort(address)
		address = net.JoinHostPort(host, port)
	}
	return address, err
}

func parseDomain(text string) (string, error) {
	if _, err := headrace.ParseAddress(text); err != nil || strings.Contains(text, ":") {
		return "", errors.New("use a host's name, such as s3.example.com")
	}
	return text, nil
}

func loadCertificate(certFile, keyFile string) (*tls.Certificate, error) {
	if certFile == "" && keyFile == "" {
		return nil, nil
	} else if certFile == "" {
		return nil, usagef("--tls-key needs --tls-cert")
	}
	certificate, err := tls.LoadX509KeyPair(certFile, cmp.Or(keyFile, certFile))
	if err != nil {
		return nil, fmt.Errorf("load --tls-cert and --tls-key: %w", err)
	}
	return &certificate, nil
}

// gatewayCredentials takes only fixed ones, since the others expire and would ask a service.
func gatewayCredentials(ctx context.Context) (accessKey, secret string, err error) {
	setting := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	accessKey, secret = setting("AWS_ACCESS_KEY_ID"), setting("AWS_SECRET_ACCESS_KEY")
	if accessKey == "" && secret == "" {
		profile, err := awsconfig.LoadSharedConfigProfile(ctx, cmp.Or(setting("AWS_PROFILE"), "default"), func(o *awsconfig.LoadSharedConfigOptions) {
			o.CredentialsFiles = []string{cmp.Or(setting("AWS_SHARED_CREDENTIALS_FILE"), awsconfig.DefaultSharedCredentialsFilename())}
			o.ConfigFiles = []string{cmp.Or(setting("AWS_CONFIG_FILE"), awsconfig.DefaultSharedConfigFilename())}
		})
		if _, missing := errors.AsType[awsconfig.SharedConfigProfileNotExistError](err); err != nil && (!missing || setting("AWS_PROFILE") != "") {
			return "", "", fmt.Errorf("read AWS's credentials: %w", err)
		}
		accessKey, secret = profile.Credentials.AccessKeyID, profile.Credentials.SecretAccessKey
	}
	if accessKey == "" || secret == "" {
		return "", "", errors.New("the gateway is never anonymous; set both AWS_ACCESS_KEY_ID, to any name, " +
			"and AWS_SECRET_ACCESS_KEY, to a secret such as `openssl rand -hex 20` prints")
	}
	return accessKey, secret, nil
}

func serveS3(ctx context.Context, dir string, config gateway.Config) error {
	accessKey, secret, err := gatewayCredentials(ctx)
	if err != nil {
		return err
	}
	config.Credentials = map[string]string{accessKey: secret}
	g, err := gateway.Serve(dir, config)
	switch {
	case errors.Is(err, gateway.ErrNeedsCertificate) && config.Encrypt == headrace.EncryptAlways:
		return usagef("%w; give --tls-cert and --tls-key", err)
	case errors.Is(err, gateway.ErrNeedsCertificate):
		return usagef("%w; give --tls-cert and --tls-key, or on a trusted network --encrypt never", err)
	case err != nil:
		return err
	}
	if ports, err := g.RDMAPorts(); err != nil {
		logs.remark("Objects travel over HTTP only: %v", err)
	} else {
		logs.remark("Objects travel over RDMA, not encrypted, for clients that ask: %s", strings.Join(ports, ", "))
	}
	logs.remark("Serving the folders of %s as buckets, to the access key %s. For clients, set:", dir, accessKey)
	if err = stdout.print("AWS_ENDPOINT_URL=%s", shellWord(reachable(g.URL()))); err == nil {
		select {
		case <-ctx.Done(): // a signal is how a server is meant to end
		case <-g.Done():
		}
	}
	return errors.Join(err, g.Close())
}

// reachable puts this host's name in place of the address that stands for all of its own.
func reachable(endpoint string) string {
	host, err := os.Hostname()
	if err != nil {
		return endpoint
	}
	return strings.NewReplacer("//[::]:", "//"+host+":", "//0.0.0.0:", "//"+host+":").Replace(endpoint)
}
