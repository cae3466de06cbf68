package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/s3"
)

func pushCommand() *cobra.Command {
	var config headrace.Config
	opts := dispatch.PushOptions{Progress: new(dispatch.Progress)}
	cmd := &cobra.Command{
		Use:   "push DIR s3://BUCKET/PREFIX",
		Short: "Store the files of a directory as objects in S3",
		Long: `Store the files of a directory as objects under a prefix in S3. Nothing is deleted.

The bytes travel by RDMA where the server offers it, and over HTTP elsewhere. The
server and the credentials come from the usual AWS_* variables and files.`,
		Example: "  headrace push ./llama s3://models/llama\n  AWS_ENDPOINT_URL=https://store:9000 headrace push ./llama s3://models/llama --exclude '*.bin'",
		Args:    takes(2, 2, "DIR and s3://BUCKET/PREFIX"),
	}
	dialOptions(cmd, &config, &opts.S3.Wait)
	treeOptions(cmd, &opts.Filter, &opts.FollowLinks)
	asJSON := jsonOption(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		to, err := s3.ParseURL(args[1])
		switch err = cmp.Or(err, opts.Filter.Validate(), settleTransport(&config)); {
		case err != nil:
			return usageError{err}
		case args[0] == "":
			return usagef("DIR is empty")
		case config.Transport == headrace.SharedMemory:
			return usagef("S3 travels over rdma or tcp, so it cannot go with --transport %s", config.Transport)
		}
		opts.S3.Transport, opts.S3.Encrypt, opts.S3.Timeout = config.Transport, config.Encrypt, config.Timeout
		opts.S3.RDMADevices, opts.S3.RDMA, opts.S3.Logger = config.RDMADevices, config.RDMA, config.Logger

		var result dispatch.PushResult
		err = withProgress(func() status {
			s := opts.Progress.Snapshot()
			return status{s.Phase.String(), s.DoneBytes, s.TotalBytes, s.FetchedBytes}
		}, func() error {
			result, err = dispatch.Push(cmd.Context(), args[0], to, opts)
			return err
		})
		if err != nil {
			return err
		}
		if *asJSON {
			return stdout.json(pushRecord{to.Folder().String(), result.Files, result.Bytes, result.SentBytes, result.Duration.Seconds(), result.Path.String(), result.Path.Encrypted()})
		}
		return stdout.print("%s", describePush(result, to.Folder()))
	}
	return cmd
}

func describePush(r dispatch.PushResult, to s3.Location) string {
	return fmt.Sprintf("Pushed %s, %s to %s in %.2f s at %s over %s, %s", formatFiles(r.Files), formatSize(r.Bytes), to,
		r.Duration.Seconds(), formatRate(float64(r.SentBytes)/r.Duration.Seconds()), r.Path, formatEncrypted(r.Path.Encrypted()))
}

type pushRecord struct {
	Target    string  `json:"target"`
	Files     int64   `json:"files"`
	Bytes     int64   `json:"bytes"`
	SentBytes int64   `json:"sent_bytes"`
	Seconds   float64 `json:"seconds"`
	Transport string  `json:"transport"`
	Encrypted bool    `json:"encrypted"`
}
